__version__ = "0.1.0"

from .all import *  # noqa: F403
from .all import __all__ as __all__
