"""Online regressors, whose forecasts `Thompson(predictor=...)` learns in place of the rewards."""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.policies.predictors import Lasso, Predictor, Ridge

__all__ = ["Lasso", "Predictor", "Ridge"]
