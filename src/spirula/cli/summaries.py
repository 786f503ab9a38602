"""What `eval` prints for each kind of model."""

from typing import Any

Figures = dict[str, Any]

_WIDEST_MATRIX = 40


def signal(result: Figures) -> str:
    errors = result["by_target"].items()
    return "\n".join(f"{name}: RMSE {rmse:.4g} over {result['rows']} rows" for name, rmse in errors)


def few_shot(result: Figures) -> str:
    return "{ways}-way {shots}-shot accuracy {accuracy:.2%} +- {interval:.2%}".format(**result)


def text(result: Figures) -> str:
    line = "Loss {loss:.4f} ({bits:.3f} bits, perplexity {perplexity:.2f}) over {tokens} tokens"
    return line.format(**result)


def classifier(result: Figures) -> str:
    title, labels = (
        "Accuracy {accuracy:.2%} on {examples} examples".format(**result),
        result["labels"],
    )
    if len(labels) > _WIDEST_MATRIX:
        return f"{title}. --json has the confusion matrix."
    rows = [["true \\ predicted", *labels]]
    rows += [
        [label, *map(str, row)] for label, row in zip(labels, result["confusion"], strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([title, "", *("  ".join(map(str.rjust, row, widths)) for row in rows)])


def policy(result: Figures) -> str:
    lines = [f"Mean return of {result['trials']} trials, with its 95% interval"]
    for name, figures in {"agent": result, **result["baselines"]}.items():
        lines.append(f"{name:<16}{figures['return']:>10.4g} +- {figures['interval']:.2g}")
    if len(episodes := result["by_episode"]) > 1:
        lines.append(f"The agent's first episode: {episodes[0]:.4g}; its last: {episodes[-1]:.4g}")
    return "\n".join([*lines, f"Plot: {result['plot']}"])
