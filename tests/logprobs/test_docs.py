import re
from pathlib import Path

from replay.logprobs import restricted

PAGE = (Path(__file__).parents[2] / "docs" / "logprobs.md").read_text()


def test_the_examples_run(real_tiles):
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_size_rule_is_stated_as_coded():
    stated = [int(cost) for cost in re.findall(r"than 1/(\d+) of", PAGE)]
    assert stated == [restricted.CPU_FORWARD_COST, restricted.CPU_BACKWARD_COST, restricted.GPU_COST]
