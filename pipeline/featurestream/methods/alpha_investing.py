"""Alpha-investing: Zhou, Foster, Stine and Ungar, "Streamwise Feature Selection", Journal of
Machine Learning Research 7, 2006.

The paper's p-value applies to one vector against one vector. Wider columns use Wilks' lambda.
"""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from featurestream.columns import Block, Target
from featurestream.limits import Budget
from featurestream.methods.base import Arrays
from featurestream.methods.candidate_set import CandidateSetMethod
from featurestream.methods.candidate_steps import ALPHA_PAYOUT, Action, Step
from featurestream.settings import IndependenceSettings, TimeSettings


class AlphaInvesting(CandidateSetMethod):
    def __init__(self, settings: TimeSettings, target: Target, kept: Block, budget: Budget) -> None:
        test_settings = IndependenceSettings(test="fisher-z", time_ordered=settings.time_ordered)
        super().__init__(test_settings, target, kept, budget)
        # Wealth starts at 0.5. The intercept is candidate 1, which bids half of it and is accepted.
        self._run_state["wealth"], self._run_state["bid_count"] = 0.25 + ALPHA_PAYOUT, 1

    @override
    def get_steps(self) -> Sequence[Step]:
        return [Step(Action.INVEST_ALPHA)]

    @override
    def get_state(self) -> Arrays:
        return {"account": np.array([self._run_state["wealth"], self._run_state["bid_count"]])}

    @override
    def set_state(self, state: Arrays, columns: Mapping[int, Arrays]) -> None:
        super().set_state(state, columns)
        self._run_state["wealth"], self._run_state["bid_count"] = state["account"]
