"""Call formats: how tool calls and their results are written inside a turn. The chat template frames the turns."""

from ninefold.harnesses.formats.base import CallFormat
from ninefold.harnesses.formats.json_calls import Granite, HermesJson
from ninefold.harnesses.formats.qwen_xml import QwenXml
from ninefold.harnesses.formats.xtml import Xtml

FORMATS: dict[str, CallFormat] = {"hermes": HermesJson(), "qwen_xml": QwenXml(), "granite": Granite(), "xtml": Xtml()}
