"""A peer silently ignores fields that it does not know, so messages change with the version."""

import hashlib
import json

import msgspec

from kvferry.handoff.messages import Standing
from kvferry.handoff.network import DECODER
from kvferry.transport.handshake import PROTOCOL_VERSION
from kvferry.transport.messages import ON_STREAM

SHAPES = {3: "d5f90da8a412b6b5"}


def without_prose(schema):
    if isinstance(schema, dict):
        return {key: without_prose(each) for key, each in schema.items() if key != "description"}
    return list(map(without_prose, schema)) if isinstance(schema, list) else schema


def test_the_messages_are_those_of_their_version():
    schemas = msgspec.json.schema_components([DECODER.type, ON_STREAM.type, Standing])[1]
    text = json.dumps(without_prose(schemas), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    assert digest == SHAPES[PROTOCOL_VERSION], "a message has changed: raise PROTOCOL_VERSION"
