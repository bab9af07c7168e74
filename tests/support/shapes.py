"""A row of each shape that needs no settings, from a question and its answer."""


def _asked(question):
    return [{"role": "user", "content": question}]


SHAPES = {
    "text": lambda q, a: {"prompt": q, "answer": a},
    "conversation": lambda q, a: {"prompt": [{"role": "system", "content": "Be brief."}, *_asked(q)], "answer": a},
    "messages": lambda q, a: {"messages": [*_asked(q), {"role": "assistant", "content": a}]},
    "gsm8k": lambda q, a: {"question": q, "answer": f"Think about 5 things.\n#### {a}"},
    "math": lambda q, a: {"problem": q, "solution": f"From 5 we get $\\boxed{{{a}}}$.", "level": 1},
    "math-500": lambda q, a: {"problem": q, "solution": "From 5.", "answer": a},
    "input": lambda q, a: {"input": q, "output": a},
    "verl": lambda q, a: {
        "data_source": "sums",
        "prompt": _asked(q),
        "reward_model": {"style": "rule", "ground_truth": a},
        "extra_info": {"index": 0},
    },
}
