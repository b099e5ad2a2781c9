"""Online regressors, whose forecasts `Thompson(predictor=...)` learns in place of the rewards."""

from ppl_bandits.policies.predictors import Lasso, Predictor, Ridge

__all__ = ["Lasso", "Predictor", "Ridge"]
