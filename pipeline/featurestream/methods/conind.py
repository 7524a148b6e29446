"""ConInd: You, Wu, Shen, He, Yuan, Chen, Deng and Ma, "Online Streaming Feature Selection via
Conditional Independence", Applied Sciences 8(12), 2018.

The paper does not bound the conditioning sets of step 3; here the bound is ``max_given``. An exact
linear combination of members is discarded, where the paper would evict one of those members.
"""

from collections.abc import Sequence
from typing import override

from featurestream.methods.candidate_set import CandidateSetMethod
from featurestream.methods.candidate_steps import Action, Step
from featurestream.settings import SubsetSettings


class ConInd(CandidateSetMethod):
    settings: SubsetSettings

    @override
    def get_steps(self) -> Sequence[Step]:
        max_given = self.settings.max_given
        return [
            # Step 1: filtering of null-conditional independence.
            Step(Action.DISCARD_IF_IRRELEVANT),
            # Step 2: filtering of single-conditional independence, of the candidate and then by it.
            Step(Action.DISCARD_IF_SEPARATED, max_size=1),
            Step(Action.DISCARD_IF_LINEAR_COMBINATION, max_size=max_given),
            Step(Action.EVICT_SEPARATED_MEMBERS, max_size=1),
            # Step 3: filtering of multi-conditional independence, of the candidate last.
            Step(Action.EVICT_SEPARATED_MEMBERS, min_size=2, max_size=max_given),
            Step(Action.DISCARD_IF_SEPARATED, min_size=2, max_size=max_given),
        ]

    @override
    def get_notes(self, column_count: int) -> list[str]:
        alpha = self.settings.alpha
        return [
            f"ConInd does not correct for many tests: at α = {alpha:g}, about "
            f"{alpha * column_count:,.0f} of {column_count:,} unrelated columns would pass step 1 "
            "by chance.",
            *super().get_notes(column_count),
        ]
