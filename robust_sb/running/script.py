"""Run a recipe's script as Python would, see each Brain that it builds, and tell its user."""

import atexit
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from speechbrain import Brain
from speechbrain.utils.distributed import if_main_process

from robust_sb.core.context import patched
from robust_sb.core.ranks import prepare_to_exit
from robust_sb.running.hooks import BrainHooks, Method

logger = logging.getLogger(__name__)


class RecipeError(Exception):
    """The command cannot do its work on this recipe. The message says what to change."""


class NoBrainError(RecipeError):
    """The script came to its end without building a Brain."""


class Stop(BaseException):
    """Ends the script early. As with ``SystemExit``, its ``except Exception`` lets this through."""


def stop(*_: Any, **__: Any) -> NoReturn:
    """A hook that ends the script."""
    raise Stop


def run_script(script: Path, arguments: Sequence[str], on_built: Callable[[Brain], None]) -> None:
    """Run ``script`` as ``__main__``, until it ends or raises ``Stop``.

    Its own exceptions and ``sys.exit`` pass through. Raises ``NoBrainError`` if it builds none.
    """
    built = []

    def build(stock: Method, brain: Brain, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        on_built(brain)
        built.append(type(brain))

    # runpy would put the full path in sys.argv[0], or a relative one in __file__.
    main = ModuleType("__main__")
    main.__file__ = str(script.absolute())
    code = compile(script.read_bytes(), main.__file__, "exec", dont_inherit=True)
    caller, sys.modules["__main__"] = sys.modules["__main__"], main
    try:
        with (
            BrainHooks(__init__=build).installed(),
            patched(sys, argv=[str(script), *arguments]),
            patched(sys, path=[str(script.resolve().parent), *sys.path]),
        ):
            exec(code, vars(main))
        prepare_to_exit()
    except Stop:
        return
    except SystemExit as error:
        if error.code or built or {"-h", "--help"} & set(arguments):
            raise
    finally:
        sys.modules["__main__"] = caller
        # This runs before the script's own exit handlers, which may pickle its classes.
        atexit.register(sys.modules.__setitem__, "__main__", main)
    if not built:
        raise NoBrainError(
            f"{script} ended without building a speechbrain.Brain, so there was none to work on. "
            "Give the recipe's training script, or call robust_sb.convert on the model in this one."
        )


def say(message: str) -> None:
    """Print, whether or not the recipe has set up logging. Its log file gets a copy."""
    if if_main_process():
        print(f"robust-sb: {message}", file=sys.stderr, flush=True)
        logger.debug("%s", message)
