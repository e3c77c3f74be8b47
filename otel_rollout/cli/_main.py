"""The command group. Each command loads only when it is called, which keeps `status` and `run` quick."""

import atexit
import gc
import importlib
import io
import keyword
import sys
from typing import Any

import click

from otel_rollout._base.log import is_debugging, printable
from otel_rollout._journal.layout import RunError

_COMMANDS: tuple[str, ...] = (
    "run",
    "demo",
    "doctor",
    "export",
    "runs",
    "config",
    "summary",
    "findings",
    "watch",
    "status",
    "show",
    "group",
)
_COMMANDS += ("grep", "ask", "prompts", "label", "compare", "sql", "dataset", "import", "view", "report")
_COMMANDS += ("mcp", "remove")


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # A run's text may have characters that the terminal's encoding lacks. They are spelled out, as on stderr.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)  # at exit the collector would go through all that was read, for nothing
        return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"otel_rollout.cli._{cmd_name}")
        command: click.Command = getattr(module, cmd_name + "_" * keyword.iskeyword(cmd_name))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RunError, OSError) as error:
            if is_debugging():
                raise
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="otel-rollout")
def main() -> None:
    """Trace RL and LLM training, and ask a run which rollout is stuck, which was worst and why a step was slow."""
