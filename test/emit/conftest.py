from cli.conftest import kpad_command  # noqa: F401
