"""OSFS and Fast-OSFS: Wu, Yu, Ding, Wang and Zhu, "Online Feature Selection with Streaming
Features", IEEE Transactions on Pattern Analysis and Machine Intelligence 35(5), 2013.

A conditioning set has at most ``max_given`` members. An exact linear combination of members is
discarded, where OSFS would evict one of those members.
"""

from collections.abc import Sequence
from typing import override

from featurestream.methods.candidate_set import CandidateSetMethod
from featurestream.methods.candidate_steps import Action, Step
from featurestream.settings import SubsetSettings


class OSFS(CandidateSetMethod):
    settings: SubsetSettings

    @override
    def get_steps(self) -> Sequence[Step]:
        max_given = self.settings.max_given
        return [
            # Online relevance analysis.
            Step(Action.DISCARD_IF_IRRELEVANT),
            Step(Action.DISCARD_IF_LINEAR_COMBINATION, max_size=max_given),
            # Online redundancy analysis, of the candidate last.
            Step(Action.EVICT_SEPARATED_MEMBERS, max_size=max_given),
            Step(Action.DISCARD_IF_SEPARATED, max_size=max_given),
        ]


class FastOSFS(CandidateSetMethod):
    settings: SubsetSettings

    @override
    def get_steps(self) -> Sequence[Step]:
        max_given = self.settings.max_given
        return [
            # Online relevance analysis.
            Step(Action.DISCARD_IF_IRRELEVANT),
            Step(Action.DISCARD_IF_LINEAR_COMBINATION, max_size=max_given),
            # Online redundancy analysis, of the candidate first.
            Step(Action.DISCARD_IF_SEPARATED, max_size=max_given),
            Step(Action.EVICT_SEPARATED_MEMBERS, max_size=max_given),
        ]
