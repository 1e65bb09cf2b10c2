import pytest

from ninefold.envs.schemas import plain_schema

INTEGER = {"type": "integer"}


def ref(name):
    return {"$ref": f"#/definitions/{name}"}


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (ref("N"), INTEGER),
        ({"allOf": [ref("N")], "description": "d"}, INTEGER | {"description": "d"}),
        ({"anyOf": [ref("N"), {"type": "null"}], "default": None}, INTEGER),
        ({"oneOf": [ref("N"), {"type": "string"}]}, {"oneOf": [INTEGER, {"type": "string"}]}),
        ({"additionalProperties": ref("N")}, {"additionalProperties": INTEGER}),
        ({"prefixItems": [ref("N")]}, {"prefixItems": [INTEGER]}),
        ({"properties": {"title": ref("N"), "gone": None}}, {"properties": {"title": INTEGER}}),
        (ref("Missing"), ref("Missing")),
        ({"$ref": "#missing"}, {"$ref": "#missing"}),
        ({"if": ref("N"), "unevaluatedProperties": ref("N")}, {"if": INTEGER, "unevaluatedProperties": INTEGER}),
        ({"anyOf": [ref("N"), {"type": "null"}], "default": 5}, {"type": ["integer", "null"], "default": 5}),
        ({"properties": {"any": True, "never": False}}, {"properties": {"any": {}}}),
        ({"items": True, "additionalProperties": True}, {"items": {}, "additionalProperties": True}),
    ],
)
def test_references_are_written_out_wherever_they_stand(given, plain):
    assert plain_schema(given | {"definitions": {"N": INTEGER | {"title": "N"}}}) == plain


def test_a_long_chain_is_followed_to_its_end():
    chain = {str(step): ref(step + 1) for step in range(10)} | {"10": INTEGER}
    assert plain_schema(ref(0) | {"definitions": chain}) == INTEGER


def test_a_definition_that_holds_itself_ends_in_its_type():
    node = {"type": "object", "properties": {"next": ref("Node")}}
    assert plain_schema(ref("Node") | {"definitions": {"Node": node}})["properties"] == {"next": {"type": "object"}}


def test_a_schema_that_doubles_at_each_step_is_refused():
    doubling = {str(step): {"properties": {"a": ref(step + 1), "b": ref(step + 1)}} for step in range(25)}
    with pytest.raises(ValueError, match="too large"):
        plain_schema(ref(0) | {"definitions": doubling})
