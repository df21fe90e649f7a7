"""The console: the pages that the API serves at `/`, and the routes behind them."""

from starlette.types import ASGIApp

from freshfeed.serve.wiring import Wiring


def create_app(wiring: Wiring) -> ASGIApp:
    """The API with the console. It imports late, so that a new worker answers its supervisor soon."""
    from freshfeed.console.pages import Pages
    from freshfeed.console.routes import add_routes
    from freshfeed.serve.app import create_api

    return Pages(create_api(wiring, add_routes), wiring.settings.serve)
