"""`llmft.main`: runs a recipe as a program, with the documented exit statuses."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from llmft import lifetime, signals
from llmft.config import Config, load_config
from llmft.errors import ConfigError, RunError

if TYPE_CHECKING:
    from llmft.recipe import Recipe

FAILED, WRONG_INPUT = 1, 2
_HARMLESS_WARNINGS = (
    r"barrier\(\): using the device under current context|Attempting to run cuBLAS, but there was no current"
    r"|TypedStorage is deprecated|\s*Online softmax is disabled"
)


def main(recipe_class: "type[Recipe] | None" = None, argv: Sequence[str] | None = None) -> None:
    """Train as `CONFIG [key=value ...]` on the command line says."""
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or arguments[0] in ("-h", "--help"):
        print(
            f"usage: composer [-n N] {sys.argv[0]} CONFIG [key=value ...]", file=sys.stdout if arguments else sys.stderr
        )
        sys.exit(0 if arguments else WRONG_INPUT)
    signals.stop_at_once()
    lifetime.end_with_launcher()
    lifetime.end_without_abort()
    try:
        _run(recipe_class, load_config(arguments[0], arguments[1:]))
    except signals.Stopped:
        signals.ignore_stop_signals()
        lifetime.exit_soon(signals.STOPPED)
    except Exception as error:
        if lifetime.is_lost_contact(error):
            lifetime.end_as_bystander()
        exit_for(error)


def exit_for(error: Exception) -> NoReturn:
    # The launcher ends every rank once one has exited, which must not replace this status.
    signals.ignore_stop_signals()
    if isinstance(error, ConfigError | RunError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    lifetime.exit_soon(WRONG_INPUT if isinstance(error, ConfigError) else FAILED)


def quieten_libraries() -> None:
    import transformers

    warnings.showwarning = _show_warning
    warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
    transformers.logging.disable_progress_bar()


def _run(recipe_class: "type[Recipe] | None", config: Config) -> None:
    # Imported only now, so that a wrong config fails before the seconds that these take.
    import torch

    from llmft.parallel.nodes import roll_call
    from llmft.recipe import Recipe

    # Importing Composer has replaced the handlers.
    signals.stop_at_once()
    quieten_libraries()
    roll_call(config)
    try:
        (recipe_class or Recipe)(config).run()
    except torch.OutOfMemoryError as error:
        error.add_note("No smaller microbatch helps here. `llmft plan` shows the settings that make a model fit.")
        raise
    torch.distributed.destroy_process_group()


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr)
