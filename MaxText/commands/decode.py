"""Sample from a run's newest checkpoint, or from load_parameters_path.

maxloom decode run_name=demo prompt='def ' decode_sampling_strategy=nucleus decode_sampling_nucleus_p=0.9
"""

from MaxText import console
from MaxText.errors import Refusal, RunFailure
from MaxText.pyconfig import Request, load
from MaxText.run import configure
from MaxText.run.trained import Model


def run(request: Request) -> None:
    if load(request).checkpoint.load_full_state_path:
        raise Refusal("decode needs only the weights. Give that path as load_parameters_path.")
    config = configure.for_trained(request)
    keys = config.decode
    completion = Model(config).generate([keys.prompt])[0]
    console.say(f"Input `{keys.prompt}` -> `{completion}`")
    if not completion.startswith(keys.autoregressive_decode_assert):
        raise RunFailure(f"The completion does not start with `{keys.autoregressive_decode_assert}`.")
