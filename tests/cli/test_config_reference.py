from ninefold.cli import usage
from ninefold.cli.composing.keys import schema_keys
from scripts import config_reference


def test_every_key_of_every_command_has_a_description():
    assert list(config_reference.SCHEMAS) == list(usage.COMMANDS)
    keys = [key for schema in config_reference.SCHEMAS.values() for key in schema_keys(schema)]
    lacking = {f"{key.owner.__name__}.{key.field.name}" for key in keys if not config_reference.description(key)}
    assert not lacking, f"put a string literal after each of {', '.join(sorted(lacking))}"


def test_the_page_is_up_to_date():
    is_current = config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page()
    assert is_current, "docs/configuration.md is stale; run `make docs`"


def test_a_row_has_the_defaults_the_bounds_and_the_description():
    page = config_reference.page()
    assert "| `micro_batch_tokens` | `4096`<br>full: `1024`<br>rl: `1024` | integer ≥ 16 | Tokens in one" in page
    assert "| `rl.partial.share` | `0.9`<br>rl: `1` | number > 0 and ≤ 1 |" in page
    assert "| `domains.NAME.experts.EFFORT.tau` | `1`<br>overridden in recipe, tiny | number > 0 |" in page
