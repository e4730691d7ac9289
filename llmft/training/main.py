"""`llmft.main`: runs a recipe as a program, with the documented exit statuses."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llmft.config import Config, load_config
from llmft.runtime import RunError, first_line, lifetime, signals
from llmft.runtime.console import quieten_libraries

if TYPE_CHECKING:
    from llmft.training.recipe import Recipe


def main(
    recipe_class: "Callable[[Config], Recipe] | None" = None, argv: Sequence[str] | None = None, *, trains: bool = True
) -> None:
    """Train as `CONFIG [key=value ...]` on the command line says."""
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or arguments[0] in ("-h", "--help"):
        print(
            f"usage: composer [-n N] {sys.argv[0]} CONFIG [key=value ...]", file=sys.stdout if arguments else sys.stderr
        )
        sys.exit(0 if arguments else lifetime.WRONG_INPUT)
    signals.stop_at_once()
    lifetime.end_with_launcher()
    with lifetime.ending_promptly():
        try:
            _run(recipe_class, load_config(arguments[0], arguments[1:], trains=trains))
        except Exception as error:
            if lifetime.is_lost_contact(error):
                lifetime.end_as_bystander()
            lifetime.exit_for(error)


def _run(recipe_class: "Callable[[Config], Recipe] | None", config: Config) -> None:
    # Imported only now, so that a wrong config fails before the seconds that these take.
    # What they make lives to the end, so no collection need ever look at it.
    gc.disable()
    import torch

    from llmft.hardware.device_memory import is_out_of_driver_memory
    from llmft.parallel.nodes import roll_call
    from llmft.training.recipe import Recipe

    gc.freeze()
    gc.enable()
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
