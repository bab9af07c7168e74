import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.rewards.built_in import choice, exact, json_schema, math, number, overlong, regex
from grpo.rewards.patterns import matcher
from grpo.rewards.reasoning import split_reply
from grpo.rewards.results import GAVE_UP
from tests.support.needs import gsm8k_folder


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "expected"),
    [
        (exact, " 007\n", "007", 1),
        (exact, "7", "007", 0),
        (number, "3 + 4, so it is $1,000.00.", "1000", 1),
        (number, "1,2,3", "3", 1),
        (number, "It is -5", "5", 0),
        (number, "It is \N{MINUS SIGN}5", "-5", 1),
        (number, "pages 10-12", "12", 1),
        (number, "about .5", "0.5", 1),
        (number, "4 or 5", "4", 0),
        (number, "none", "0", 0),
        (math, r"So \boxed{\frac{1}{2}}", "0.5", 1),
        (math, r"$\boxed{2\sqrt{2}}$", r"\sqrt{8}", 1),
        (math, r"\boxed{2}", r"2\sqrt{2}", 0),
        (math, r"The answer is 3", r"We get $\boxed{3}$.", 1),
        (math, "It costs $5 and $6.\n#### 1,100", "1100", 1),
        (math, "#### 2\nAdd them, and the answer is 9", "9", 1),
        (math, "The answer is 73", "72", 0),
        (math, "", "72", 0),
        (math, r"\boxed{0.00001}", "1e-05", 1),
        (number, "1000", "1E3", 1),
        (number, "It grows by 5e-4 a day", "0.0005", 1),
        (number, "It grows by 5e-4", "4", 0),
        (number, r"About $3 \times 10^{8}$", "3e8", 1),
        (number, "That makes $12{,}250$.", "12250", 1),
        (number, "<think>Is it 9?", "9", 0),
        (exact, "<think>A river town.</think>\nOulu", "Oulu", 1),
        (exact, "<answer>Oulu</answer>", "Oulu", 1),
        (math, "We get $20 + 3$, less one. <answer>22</answer>", "22", 1),
        (math, r"<answer>So it is \boxed{\frac{2}{4}}.</answer> Done in 3 steps.", "0.5", 1),
        (math, "<answer>1</answer> <answer>2</answer>", "2", 0),
        (math, r"<think>\boxed{8}? No.</think> It is 7.", "8", 0),
        (math, r"<think>It may be \boxed{8}, but", "8", 0),
        (math, r"I had \boxed{8}, but missed one. So \boxed{9}.", "9", 1),
        (math, r"I had \boxed{8}, but missed one. The final answer is 9.", "8", 0),
        (math, r"\boxed{2\sqrt2}, so the answer is 2.83 or so.", r"\sqrt{8}", 1),
        (math, r"\boxed{5} or \boxed{6}", "6", 0),
        (math, r"\boxed{6}, \boxed{6}", "6", 1),
        (math, r"$x = \boxed{2}$ and $x = \boxed{1}$", "1, 2", 1),
        (math, r"\boxed{5, 6}", "6", 0),
        (math, "The answer is 4, 5 or 6.", "6", 0),
        (math, "4 5 6", "6", 0),
        (math, "So she has 3 + 3 = 6 pears.", "6", 1),
        (math, "The answer is 18 dollars, as 9 x 2 = 18.", "18", 1),
        (math, "It costs $5 and then $6 more, so $11.", "11", 1),
        (math, r"Thus $y = \frac{3}{6}$.", "0.5", 1),
        (math, "It is 3/4.", "0.75", 1),
        (math, r"\boxed{0.333333}", r"\frac13", 1),
        (math, r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (math, "2x + 1", "1+2x", 1),
        (math, r"\boxed{\left(1, \dfrac{1}{2}\right)}", "(1, 0.5)", 1),
        (math, r"\boxed{5 \text{ cm}}", "5", 1),
        (math, r"\boxed{90^\circ}", "90", 1),
        (math, r"\boxed{25\%}", "25", 1),
        (math, r"\boxed{2.5e21}", r"2.5 \times 10^{21}", 1),
        (math, r"\boxed{6 \times 10^{-9}}", "2e-8", 0),
        (math, r"\boxed{\frac{1}{10^{9}}}", "2e-8", 0),
        (math, r"\boxed{\frac{2}{10^{8}}}", "2e-8", 1),
        (math, r"\boxed{0}", "2e-8", 0),
        (math, r"\boxed{QRP}", "PQR", 0),
        (math, r"\boxed{\angle QRP}", r"\angle PQR", 0),
        (math, r"\boxed{\text{East}}", "east", 1),
        (math, r"\boxed{seat}", "east", 0),
        (math, r"\boxed{6:40}", "3:20", 0),
        (math, "It is at 03:20.", "3:20", 1),
        (math, r"\boxed{41_5}", "41_7", 0),
        (math, r"\boxed{41_{7}}", "41_7", 1),
        (math, "The answer is (C).", "C", 1),
        (math, "The answer is (B) or (C).", "C", 0),
        (math, r"\boxed{np.arcsin(10/13)}", "np.arcsin(10/13)", 1),
        (math, r"\[ \boxed{5} \quad \text{or} \quad \boxed{6} \]", "6", 0),
        (math, r"\boxed{5}, or it could be \boxed{6}", "6", 0),
        (math, "The answer is 5 apples or 6 apples.", "6", 0),
        (math, "The answer is 5, not 6.", "5", 1),
        (math, "The answer is 6. Let me check that this answer is right: 12 / 2.", "6", 1),
        (math, "Answer: She has 3. Twice that is 6 in all.", "6", 1),
        (math, r"So the chance is \frac{5}{6}.", "6", 0),
        (math, r"So the chance is \frac{5}{6}.", "5/6", 1),
        (math, "The area is 6 cm^2.", "6", 1),
        (math, "The answer is 6 million.", "6", 0),
        (math, r"\boxed{6 dollars}", "6", 1),
        (math, r"\boxed{6t}", "6", 0),
        (math, r"\boxed{\frac{GM}{r^2}}", r"\frac{G M}{r^{2}}", 1),
        (math, r"\boxed{x^{2031}+1}", "1+x^{2031}", 1),
        (math, r"\boxed{2^{2031}+1}", "2^{2031}", 0),
        (math, r"\boxed{(a+b+c)^{100}}", "a+1", 0),
        (math, r"\boxed{2x + 4y = 6}", "x + 2y = 3", 1),
        (math, r"\boxed{\sin x+\cos 2x=\tan 3x}", "x=2y", 0),
        (math, r"\boxed{|x|}", "x", 0),
        (math, r"\boxed{7}", "7t", 0),
        (math, r"\boxed{3g}", "3h", 0),
        (math, r"\boxed{a^2+b^2=4}", "4", 0),
        (math, r"\boxed{2031-03-04}", "2031-04-03", 0),
        (math, "It is on 2031-04-03.", "2031-04-03", 1),
        (math, r"\boxed{6-9}", "2-5", 0),
        (math, r"\boxed{3 4}", "7", 0),
        (math, r"\boxed{12 500}", "12500", 1),
        (math, r"\boxed{g(t)}", "g'(t)", 0),
        (math, r"\boxed{3,4}", "3,3,4", 0),
        (math, r"\boxed{4,3}", "3, 4", 1),
        (math, r"\boxed{y}", r"\sqrt{y^2}", 0),
        (math, r"\boxed{50}", r"\max(y,50)", 0),
        (math, r"\boxed{8 \text{ m}}", r"8 \text{ km}", 0),
        (math, r"\boxed{8 \text{ metres}}", r"8 \text{ m}", 1),
        (math, r"\boxed{\frac{\pi}{2} \text{ cm}^2}", r"\pi/2", 1),
        (math, "The answer is \N{EN DASH}8", "8", 0),
        (math, "The answer is \N{VULGAR FRACTION THREE QUARTERS}", "0.75", 1),
        (math, r"\boxed{\frac{1}{6}}", r"0.1\overline{6}", 1),
        (math, r"\boxed{20} Wait, I left one out. The answer is 21.", "21", 1),
        (math, r"<seed:think>\boxed{20}", "20", 0),
        (number, "So it is 3/4.", "4", 0),
        (number, "So it is 3/4.", "0.75", 1),
        (number, r"It is \sqrt{5}", "5", 0),
        (number, "It is 10^4", "10000", 1),
        (choice, "The answer is A because B is too small.", "A", 1),
        (choice, "A is wrong. The correct option is C.", "C", 1),
        (choice, "Answer: (C) I and II only", "C", 1),
        (choice, "(B) or (C)", "B", 0),
        (choice, "C", "C", 1),
        (choice, r"A and B fail, so \boxed{\text{(C)}}", "c", 1),
        (choice, "A good guess. The answer is **C**.", "(C)", 1),
        (choice, "C) Vitamin D", "C", 1),
        (choice, "I think that C is right.", "C", 1),
        (choice, "The answer is B or C.", "C", 0),
        (choice, "A) no B) no C) no", "A", 0),
        (choice, "A cat is no dog.", "A", 0),
        (choice, "<think>Answer: C", "C", 0),
    ],
)
def test_built_in(reward, completion, answer, expected):
    assert reward(completion, answer) == expected


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8ks_own_solutions_score_one_and_fail_another_answer(split):
    file = gsm8k_folder() / f"{split}.jsonl"
    solutions = [json.loads(line)["answer"] for line in file.open()]
    answers = [problem.answer for problem in load_splits(Data(train=str(file))).train]
    assert set(map(math, solutions, answers)) == set(map(number, solutions, answers)) == {1.0}
    assert set(map(math, solutions[:300], (answer.replace(",", "") + "1" for answer in answers))) == {0.0}


@pytest.mark.parametrize(
    ("reply", "is_open", "expected"),
    [
        (" a ", False, ("", " a ")),
        ("<think>\na</think>\nb", False, ("a", "b")),
        ("a</think>b", False, ("a", "b")),
        ("a", True, ("a", "")),
        ("<think>a</think>b<think>c", False, ("a\nb\nc", "")),
        ("[THINK]a[/THINK]b", False, ("a", "b")),
        ("<|channel>thought\na<channel|>b", False, ("a", "b")),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", False, ("a", "b")),
        ("<|channel|>analysis<|message|>a", False, ("a", "")),
    ],
)
def test_a_reply_is_split_into_reasoning_and_final_part(reply, is_open, expected):
    assert split_reply(reply, is_open) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9}}",
        "7^{123456789}",
        "9^{{9}^{9}}",
        "(10^{7})!",
        "(x+y+z)^{900}, 1",
        "((9^{99})^{99})^{99}",
        "99999999!",
        "|y|" * 20,
        "y^" * 30 + "y",
        "(" * 30 + "1" + ")" * 30,
    ],
)
def test_math_gives_up_by_size(answer):
    assert math(rf"\boxed{{{answer}}}", "42") is GAVE_UP


@pytest.mark.parametrize(
    "loop",
    [
        r"\boxed{",
        r"\frac{1}{",
        "$1 + ",
        "1, ",
        "1,000",
        "9",
        " ",
        "<think>a</think> ",
        "<answer>",
        "answer is ",
        r"\(",
        "#",
    ],
)
def test_no_built_in_is_slowed_down_by_a_reply_that_loops(loop):
    rewards = [regex(r"<think>.*?</think>\s*<answer>.*?</answer>"), regex(r"\\boxed{.*?}x"), json_schema()]
    rewards += [lambda reply, reward=reward: reward(reply, "42") for reward in (exact, number, math)]
    math(r"\boxed{x + 1}", "42")  # Its imports.
    began, reply = time.process_time(), loop * (200_000 // len(loop))
    for reward in (*rewards, lambda reply: choice(reply, "B")):
        reward(reply)
    assert time.process_time() - began < 10  # Anything quadratic would take minutes.


def test_a_right_answer_after_a_long_loop_scores():
    assert math("Wait, $1 + 1$ is 2. " * 2000 + r"So \boxed{42}", "42") == 1


ATOMS = ["a", "B", ".", r"\s", r"\w", r"[^a\d]", "[a-c]", r"\b", "^", r"\<", "{", "(a|é)", "(?i:b)", "(?=a)", r"\n"]


@given(
    st.lists(st.tuples(st.sampled_from(ATOMS), st.sampled_from(["", "*", "+?", "{1,2}"])), min_size=1, max_size=4),
    st.sampled_from(["", "$", r"\Z"]),
    st.lists(st.text("aBb é1\n<{", min_size=1, max_size=5), min_size=5, max_size=10),
)
def test_patterns_mean_what_they_do_in_python(parts, end, texts):
    pattern = "".join(f"(?:{atom}){repeat}" for atom, repeat in parts) + end
    for text in texts:
        assert matcher(pattern, whole=False)(text) == bool(re.search(pattern, text, re.DOTALL))
        assert matcher(pattern, whole=True)(text.strip()) == bool(re.fullmatch(pattern, text.strip(), re.DOTALL))


def test_regex():
    assert [regex("42")("<think>42</think>7"), regex("</think>7")("<think>42</think>7")] == [0, 1]
    texts = ("<a>1\n2</a>\n", "So <a>1</a>", "<a>")
    assert [*map(regex("<a>.*</a>"), texts), *map(regex("<a>.*</a>", whole=True), texts)] == [1, 1, 0, 1, 0, 0]


def test_json_against_a_schema():
    reward = json_schema({"type": "object", "required": ["n"], "properties": {"n": {"type": "number"}}})
    assert list(map(reward, ('{"n": 1}', ' ```json\n{"n": 1}\n```'))) == [1, 1]
    assert set(map(reward, ('{"n": "1"}', '{"n": NaN}', 'Here: {"n": 1}', "{}", "", "[" * 10**5))) == {0}


def test_the_overlong_penalty_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    replies = [[0] * length for length in range(1, 30)]
    expected = get_soft_overlong_punishment(20, 4)(replies)
    assert [overlong()("", ids, 20) for ids in replies] == [overlong(4, 20)("", ids, 99) for ids in replies] == expected
