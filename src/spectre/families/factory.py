"""The family that a set of options describes."""

from functools import lru_cache

from spectre.families.base import Family
from spectre.families.binomial import Binomial
from spectre.families.cox import Cox
from spectre.families.gamma import Gamma
from spectre.families.gaussian import GAUSSIAN
from spectre.families.multinomial import Multinomial
from spectre.families.poisson import Poisson
from spectre.families.tweedie import GammaTweedie, PoissonTweedie, Tweedie

FAMILY_NAMES = ("gaussian", "binomial", "multinomial", "poisson", "gamma", "tweedie", "cox")
TIE_RULES = ("efron", "breslow")
DEFAULT_TWEEDIE_POWER = 1.5


@lru_cache
def create_family(
    family: str, tweedie_power: float = DEFAULT_TWEEDIE_POWER, ties: str = TIE_RULES[0]
) -> Family:
    """Return the family of validated options, such as those of `Family.to_options`."""
    tweedie = {1.0: PoissonTweedie, 2.0: GammaTweedie}.get(tweedie_power, Tweedie)(tweedie_power)
    choices = GAUSSIAN, Binomial(), Multinomial(), Poisson(), Gamma(), tweedie, Cox(ties)
    return dict(zip(FAMILY_NAMES, choices, strict=True))[family]
