import sys
from importlib.metadata import entry_points

import typer

from fedforget.cli import evidence, files, models, requests, site, tokens, webhooks
from fedforget.errors import FedforgetError


def build() -> typer.Typer:
    app = typer.Typer(
        help="Federated unlearning. Clients read FEDFORGET_URL and FEDFORGET_TOKEN.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # plain help starts twice as fast
    )
    for plugin in entry_points(group="fedforget.commands"):
        app.add_typer(plugin.load())
    for module in (site, requests, models, evidence, files):
        app.add_typer(module.commands)
    app.add_typer(tokens.commands, name="token")
    app.add_typer(webhooks.commands, name="webhook")
    return app


def main() -> None:
    try:
        build()(prog_name="fedforget")
    except (FedforgetError, OSError) as error:
        sys.exit(f"Error: {error}")
