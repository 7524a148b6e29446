"""SAOLA: Yu, Wu, Ding and Pei, "Towards Scalable and Accurate Online Feature Selection for Big
Data", IEEE International Conference on Data Mining, 2014.

The paper compares correlations. This compares explained fractions of variance or entropy, which
also exist for categorical columns. An exact linear combination of members is discarded.
"""

from collections.abc import Sequence
from typing import override

from featurestream.methods.candidate_set import CandidateSetMethod
from featurestream.methods.candidate_steps import Action, Step


class SAOLA(CandidateSetMethod):
    @override
    def get_steps(self) -> Sequence[Step]:
        return [
            Step(Action.DISCARD_IF_IRRELEVANT),
            Step(Action.DISCARD_IF_LINEAR_COMBINATION),
            Step(Action.COMPARE_PAIRS),
        ]
