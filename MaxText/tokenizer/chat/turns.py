"""Finds the assistant's turns in a rendered conversation.

The conversation is rendered once more, with a marker in each of its texts. A turn reaches from the header that a
prompt ends with, or from the start of its generation block, to the token that ends a turn. Small sample conversations
reveal the header and that token.
"""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from MaxText.errors import Refusal
from MaxText.tokenizer.chat import forms, markers
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.forms import ANSWER, NEXT_QUESTION, QUESTION, RESULT, TOOL
from MaxText.tokenizer.chat.markers import BLOCK_END, BLOCK_START, Kind, Part, marker
from MaxText.tokenizer.chat.template import ChatTemplate

Span = tuple[int, int]  # Of characters.

UNFOUND = (
    " is rendered so that the assistant's turns cannot be found. "
    "Put {% generation %} and {% endgeneration %} around them in the chat template."
)


class Rendering(NamedTuple):
    """A conversation as text. If the template does not end a last turn of the assistant's, its end is added."""

    text: str
    spans: dict[int, list[Span]]  # What the assistant writes in each turn that an end token closes, by message.
    left_out: list[Part]  # The texts that the template does not write.


class _Placed(NamedTuple):
    """A text of the conversation, and the place of its marker."""

    part: Part
    place: int


@dataclasses.dataclass(frozen=True)
class Turns:
    """How one template lays out the assistant's turns. `specials` are the texts of the tokenizer's special tokens."""

    template: ChatTemplate
    specials: Collection[str]
    eos: str = ""  # Ends a turn where the template has no token for that.

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that end a turn: the last of a conversation, an earlier one, and one that calls a tool."""
        last = self.first_special(self.after(1, Conversation([QUESTION, ANSWER])))
        earlier = self.first_special(self.after(1, Conversation([QUESTION, ANSWER, NEXT_QUESTION])))
        after_call = self.after(1, Conversation([QUESTION, self._call], [TOOL]))
        if not last:  # As in GLM, the header of the next turn ends a turn.
            calling = self.first_special(self._ending_of_call)
        elif last in after_call or (earlier and earlier in after_call):
            calling = ""
        else:  # Any special token before the last one closes a part of the call.
            calling = max((token for token in self.specials if token in after_call), key=after_call.rfind, default="")
        return list(dict.fromkeys(filter(None, [last, earlier, calling])))

    @functools.cached_property
    def before_next_question(self) -> str:
        """The text between an answer and the next question. Without an end token, an answer ends there."""
        return self.after(1, Conversation([QUESTION, ANSWER, NEXT_QUESTION])).rstrip(" ")

    def find(self, conversation: Conversation) -> Rendering:
        """Takes a conversation in the template's forms."""
        text = self.template.render(conversation)
        placed, blocks, left_out = self._places(conversation, text)
        spans = {}
        place = 0  # All before it belongs to earlier turns.
        for number, message in enumerate(conversation.messages):
            own = [each for each in placed if each.part.message == number]
            if message["role"] != ASSISTANT:
                if message["role"] != "system":  # Some templates move a system turn to the last question.
                    place = max([place, *(each.place for each in own)])
                continue
            if any(part.message == number for part in left_out):
                place = max([place, *(each.place for each in own)])
                continue

            limit = min((each.place for each in placed if each.part.message > number), default=len(text))
            blocks = [block for block in blocks if block[1] >= place]
            if own:
                written = max(each.place for each in own)
            else:
                written = blocks[0][0] if blocks else self._start(text, place, limit, own)
            stop = self._stop(text, written, limit)
            if stop is None and number == len(conversation.messages) - 1:
                text += self._ending(message)
                stop = len(text)
            own_blocks = [block for block in blocks if block[0] <= written or block[0] < (stop or 0)]
            blocks = blocks[len(own_blocks) :]
            if stop is not None:
                spans[number] = self._spans(text, (place, stop), own, own_blocks)
            place = stop or written
        return Rendering(text, spans, left_out)

    def _places(self, conversation: Conversation, text: str) -> tuple[list[_Placed], list[Span], list[Part]]:
        """Returns the texts that are written, the generation blocks, and the texts that are left out."""
        marking = markers.Marking(conversation)
        marks = (marker(BLOCK_START), marker(BLOCK_END))
        plain, places = markers.unmarked(self.template.render(marking.conversation, marks=marks))
        written = {number for number, _ in places}
        left_out = [part for number, part in enumerate(marking.parts) if number not in written]
        if plain != text:  # The template tests how a user's text ends, so only the assistant's can be marked.
            both = zip(marking.conversation.messages, conversation.messages, strict=True)
            messages = [marked if message["role"] == ASSISTANT else message for marked, message in both]
            marked_answers = dataclasses.replace(conversation, messages=messages)
            plain, places = markers.unmarked(self.template.render(marked_answers, marks=marks))
        if plain != text:
            raise Refusal(UNFOUND)

        first_places = dict(reversed(places))  # A function's name may come again, with its result.
        placed = [_Placed(part, first_places[i]) for i, part in enumerate(marking.parts) if i in first_places]
        starts = [place for number, place in places if number == BLOCK_START]
        stops = [place for number, place in places if number == BLOCK_END]
        return placed, list(zip(starts, stops, strict=True)), left_out

    def _spans(self, text: str, within: Span, own: Sequence[_Placed], blocks: list[Span]) -> list[Span]:
        """Returns a turn's generation blocks, the last with the end token. If they miss a text, all of the turn."""
        after, stop = within
        if blocks:
            blocks = [*blocks[:-1], (blocks[-1][0], max(blocks[-1][1], stop))]
            if all(any(start < each.place <= end for start, end in blocks) for each in own):
                return blocks
        return [(self._start(text, after, stop, own), stop)]

    def _start(self, text: str, after: int, limit: int, own: Sequence[_Placed]) -> int:
        """Returns where a turn's own text begins."""
        first_text = None
        if own:
            part, limit = min(own, key=lambda each: each.place)
            written = self._before_call + part.text if part.kind is Kind.CALL else part.text
            if text.endswith(written, after, limit):
                first_text = limit - len(written)
                limit = first_text
        header, lead = self.opening
        if header and (found := text.find(header, after, limit)) >= 0:
            return found + len(header)
        if first_text is not None:
            return first_text
        if header or own:
            raise Refusal(UNFOUND)
        return after + len(lead) if text.startswith(lead, after) else after

    def _stop(self, text: str, after: int, limit: int) -> int | None:
        """Returns the place after the token that ends a turn, if there is one before `limit`."""
        tokens = filter(None, self.end_tokens or [self.eos])
        found = [(place, token) for token in tokens if (place := text.find(token, after, limit)) >= 0]
        if not found:
            return None
        place, token = min(found)
        return place + len(token)

    def _ending(self, message: Message) -> str:
        """Returns what ends a last turn that the template leaves open: what would come next in it, or else EOS."""
        if message.get("tool_calls") and self.first_special(self._ending_of_call) in self.end_tokens:
            return self._ending_of_call
        ending = self._up_to_special(Conversation([QUESTION, ANSWER, NEXT_QUESTION]))
        ending = ending or next(iter(self.end_tokens), self.eos)
        if not ending:
            raise Refusal(" has an answer that no token ends, and the tokenizer has no EOS. Set another chat_template.")
        return ending

    @functools.cached_property
    def _ending_of_call(self) -> str:
        return self._up_to_special(Conversation([QUESTION, self._call, RESULT], [TOOL]))

    def _up_to_special(self, sample: Conversation) -> str:
        """Returns what a sample's third message adds after the second, up to and with the first special token."""
        closing = self.after(1, dataclasses.replace(sample, messages=sample.messages[:2]))
        between = self.after(1, sample)
        added = between[len(os.path.commonprefix([between, closing])) :]
        if self.first_special(closing) and not sample.tools:  # The template has its own end for a last turn.
            return ""
        token = self.first_special(added)
        return added[: added.index(token) + len(token)]

    @functools.cached_property
    def _call(self) -> Message:
        return forms.Forms(self.template).message(forms.sample_call({"key": marker(1)}))

    @functools.cached_property
    def _before_call(self) -> str:
        """What the assistant writes before the name of the function that it calls."""
        between = self.after(0, Conversation([QUESTION, self._call], [TOOL])).rpartition(forms.FUNCTION)[0]
        return between[len(os.path.commonprefix([between, self.opening[1]])) :]

    @functools.cached_property
    def opening(self) -> tuple[str, str]:
        """What a prompt adds before an answer, and all that lies between a question and that answer."""
        between = self.after(0, Conversation([QUESTION, ANSWER]))
        lead = os.path.commonprefix([between, self.after(0, Conversation([QUESTION]), as_prompt=True)])
        closing = os.path.commonprefix([lead, self.after(0, Conversation([QUESTION]))])
        return lead[len(closing) :], lead

    def after(self, number: int, sample: Conversation, as_prompt: bool = False) -> str:
        """Returns a sample's text from one marker to the next. It is empty if the template cannot render that."""
        text = forms.rendered_sample(self.template, sample, as_prompt)
        return text.partition(marker(number))[2].partition(markers.STEM)[0]

    def first_special(self, text: str) -> str:
        found = [(text.find(token), -len(token), token) for token in self.specials if token in text]
        return min(found)[2] if found else ""
