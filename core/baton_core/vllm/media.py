"""Finds the images, audio and video in a conversation, without decoding its text."""

from dataclasses import dataclass

import msgspec

_MEDIA_KEYS = frozenset(
    {"image_url", "video_url", "audio_url", "file_url", "input_audio", "file", "file_data", "source"}
    | {"image_embeds", "audio_embeds", "video_embeds", "prompt_embeds", "image_pil"}
)
_decode_messages = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


@dataclass(slots=True)
class Media:
    count: int = 0
    size_bytes: int = 0
    remote: bool = False  # each engine would fetch it for itself, and might get something different


def find_media(conversation: bytes) -> Media:
    """The media in the JSON of a `messages` or `input` field."""
    media = Media()
    if conversation.find(b"[", 1) < 0:  # media comes only in a list of parts
        return media
    try:
        messages = _decode_messages(conversation)
    except msgspec.ValidationError:  # plain text, or a mistake that the engine will name
        return media
    contents = (message.get(key) for message in messages for key in ("content", "output"))
    parts = [msgspec.json.decode(raw) for raw in contents if raw and memoryview(raw)[0] == ord("[")]
    for part in parts:
        if isinstance(part, list):
            parts += part
        elif isinstance(part, dict):
            parts.append(part.get("content"))  # a tool's result has parts of its own
            for key in _MEDIA_KEYS & part.keys():
                _count(media, part[key])
    return media


def _count(media: Media, item: object) -> None:
    url = item.get("url") if isinstance(item, dict) else item
    media.count += 1
    media.size_bytes += len(msgspec.json.encode(item))
    media.remote |= isinstance(url, str) and "://" in url[:16]
