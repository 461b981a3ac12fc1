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
    """The release is newer than any that repack knows.

    It is judged as the newest known release. Releases drop formats as well as add them, so the
    verdict is `incomplete` at best.
    """,
    "warning",
    remedy="Upgrade repack, or try the model on the engine itself.",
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
