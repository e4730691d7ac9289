"""`llmft.main`: runs a recipe as a program, with the documented exit statuses."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from llmft.config import Config, load_config
from llmft.runtime import lifetime, signals
from llmft.runtime.errors import ConfigError, RunError, disk_problem, first_line
from llmft.runtime.redaction import redacted

if TYPE_CHECKING:
    from llmft.training.recipe import Recipe

FAILED, WRONG_INPUT = 1, 2
_FULL_DISK = re.compile("No space left|quota exceeded|File too large|No usable temporary directory")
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
    elif _FULL_DISK.search(cause := disk_problem(error) or ""):
        places = "in TMPDIR, LLMFT_CACHE and the folder that is written to"
        print(f"error: a disk is full ({cause}); make room {places}, and run the command again.", file=sys.stderr)
    else:
        print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    lifetime.exit_soon(WRONG_INPUT if isinstance(error, ConfigError) else FAILED)


def quieten_libraries() -> None:
    import transformers

    warnings.showwarning = _show_warning
    warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
    transformers.logging.disable_progress_bar()


def _run(recipe_class: "type[Recipe] | None", config: Config) -> None:
    # Imported only now, so that a wrong config fails before the seconds that these take.
    import torch

    from llmft.hardware.device_memory import is_out_of_driver_memory
    from llmft.parallel.nodes import roll_call
    from llmft.training.recipe import Recipe

    # Importing Composer has replaced the handlers.
    signals.stop_at_once()
    quieten_libraries()
    roll_call(config)
    try:
        (recipe_class or Recipe)(config).run()
    except torch.OutOfMemoryError as error:
        error.add_note("No smaller microbatch helps here. `llmft plan` shows the settings that make a model fit.")
        raise
    except RuntimeError as error:
        if not is_out_of_driver_memory(error):
            raise
        raise RunError(
            f"CUDA or NCCL itself is out of memory on rank {os.environ.get('RANK', 0)} ({first_line(error)}); leave it "
            "more of the GPU with a lower max_device_memory, and run the same command again."
        ) from None
    torch.distributed.destroy_process_group()


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(redacted(f"warning: {message}"), file=sys.stderr)
