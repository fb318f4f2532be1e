"""A runtime for Triton Python-backend models. `stubd.Server` runs one inside your program."""

__all__ = ["Code", "Result", "Server", "ServingError", "Stream"]

TYPE_CHECKING = False  # type checkers take it for true, and `typing` is slow to import
if TYPE_CHECKING:
    from stubd.base.version import __version__ as __version__
    from stubd.embedded import Code, Result, Server, ServingError, Stream
else:

    def __getattr__(name: str) -> object:
        """Every `stubd` command imports this package, and most need none of the server."""
        if name == "__version__":
            from stubd.base.version import __version__

            return __version__
        if name not in __all__:
            raise AttributeError(f"module 'stubd' has no attribute {name!r}")
        from stubd import embedded

        return getattr(embedded, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
