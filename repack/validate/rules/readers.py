"""Models, releases and settings that the engine does not take as transformers does."""

from repack.validate.subject import config_rule

config_rule.describe(
    "remote-code",
    """The model can be loaded only by running Python code that comes with it.

    If you pass `--trust-remote-code` to vLLM, pass it to repack too. repack itself never runs that
    code: it judges the tensors, and takes the config as it is written.
    """,
    remedy="Read the code. If you trust it, check and serve with --trust-remote-code.",
    blame="target",
    symptoms=(r"trust_remote_code=True", r"contains custom code which must be executed"),
)

config_rule.describe(
    "unknown-release",
    """repack has not run this release, or not on this kind of GPU or this family of models.

    A fault that it knows of still fails. But releases drop formats as well as add them, so finding
    none gives `incomplete`. `fix` still writes for such a target, and says that it is unconfirmed.
    """,
    "warning",
    remedy="Ask the engine itself with --engine-python PYTHON, or name a release that was run.",
    blame="target",
)

config_rule.describe(
    "routing-settings",
    """The config does not say how DeepSeek V3's router chooses experts.

    transformers always scores them with a sigmoid and adds the router's bias, and may save a config
    without those settings. vLLM then uses softmax, or has no place for the bias.
    """,
    remedy="Set topk_method to noaux_tc and scoring_func to sigmoid.",
    symptoms=(r"KeyError: '[\w.]*e_score_correction_bias'",),
)

config_rule.describe(
    "class-fault",
    """The engine's class for this family fails on weights that the engine takes in other families.

    Each class has a loader of its own. Some skip a tensor that they have no place for, and nothing
    checks afterwards: SGLang's Llama loads no scales of `fp8` in blocks, and serves noise.
    """,
    remedy="Convert it with `repack fix`, or use another engine or release.",
    blame="target",
)

config_rule.describe(
    "engine-verdict",
    """The engine that --engine-python names refuses the model, or loads it wrongly.

    It was given the config and the shapes of the tensors. A refusal counts only if the engine
    builds the same model without its quantization config.
    """,
    remedy="Try another TP size, dtype or release, or convert it with `repack fix --format`.",
    blame="target",
)

config_rule.describe(
    "engine-not-asked",
    """The engine that --engine-python names gave no answer that can be trusted.

    It runs with stand-ins for the GPU and without the checkpoint's code. If one of those may be the
    cause of an error, the verdict is `incomplete`.
    """,
    "warning",
    remedy="Start the engine on a real GPU, or leave --engine-python out.",
    blame="target",
)
