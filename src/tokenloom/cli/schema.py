"""`tokenloom schema`."""

from tokenloom.cli.output import print_json


def schema() -> None:
    """Print the JSON Schema of config files, for editors."""
    from tokenloom.config.models import json_schema

    print_json(json_schema())
