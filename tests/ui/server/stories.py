"""Stories that differ in one word, so that an answer shows whose image it came from."""

import re

WORDS: tuple[str, ...] = ("tiger", "doctor", "monkey", "pirate", "dragon", "farmer", "rabbit", "teacher")
WORDS += ("queen", "robot", "horse", "sailor", "wizard", "baker", "lion", "soldier")
STORY = (  # longer than 64 tokens, with the word all through it
    "One day a {0} went to town. The {0} had no money, so the {0} sat down and sang. People liked the {0} and gave "
    "it food. At night the {0} was cold, but a boy let the {0} in. The next day, the {0} said thank you. Then the "
    "{0} went home, and the {0} was very happy."
)


def is_about(word, text):
    return [each for each in WORDS if re.search(rf"\b{each}", text.lower())] == [word]
