"""Signs in a text that a server's answers were garbage."""

import re

# A script's output, or a field of a response.
_ANSWER = re.compile(
    r"""(?:(?:Generated text|Output|Response|generated_text)["']?: {0,9}["']?"""
    r"""|["']?\b(?:text|content|reasoning(?:_content)?)["']?(?:: ?|=)["'])([^"']{16,600})"""
)
_REPEATS = re.compile(r"(.{1,12}?)\1{9,}")
_NOT_A_NUMBER = re.compile(
    r"Corrupted: [1-9]\d{0,9} reqs|not JSON compliant: nan|logprob[\"']?[:=] ?(?i:nan)\b"
)

# Lines that a long log's excerpt must keep.
WANTED = (r"Corrupted: [1-9]", "!{16}")


def is_garbage(line: str) -> bool:
    """Whether it shows logits that are NaN, or an answer that is mostly one short piece, over and over."""
    answers = (match[1] for match in _ANSWER.finditer(line))
    return bool(_NOT_A_NUMBER.search(line)) or any(
        2 * sum(len(run[0]) for run in _REPEATS.finditer(answer) if run[1].replace("\\n", "").strip())
        > len(answer)
        for answer in answers
    )
