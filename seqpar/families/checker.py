"""The check that every request goes through, for any model and from any front end."""

from ..options.declarations import Request
from ..options.spelling import OptionError, current, spell
from .base import CheckedRequest, ModelRules


class RequestChecker:
    """Refuses, by name, whatever the model would not honour. `model` knows its options and its defaults."""

    def __init__(self, model: ModelRules, cfg_parallel: bool) -> None:
        self.model = model
        self._cfg_parallel = cfg_parallel

    def takes(self, option: str) -> bool:
        return option in self.model.options or Request.options()[option].for_any_model

    def check(self, request: Request) -> CheckedRequest:
        """`request` already has a seed, and its inputs have been read from their paths."""
        self._check_names(request)
        if request.prompt is None and self.model.needs_prompt and not request.from_latents:
            raise OptionError("prompt", "is required")
        checked = self.model.complete(request)
        self._check_guidance(request, checked)
        return checked

    def check_defaults(self, defaults: Request) -> CheckedRequest:
        """A request that adds as little as it can to `defaults`. It serves to plan memory and to warm up."""
        self._check_names(defaults)
        checked = self.model.sample(defaults)
        self._check_guidance(defaults, checked)
        return checked

    def _check_names(self, request: Request) -> None:
        for option in request.given():
            if not self.takes(option):
                reason = self.model.refusals.get(option, f"is not a setting of {self.model.name}")
                is_preset_flag = option == "preset" and current().is_flag(option)  # each preset is a flag of its own
                raise OptionError(str(request.preset) if is_preset_flag else option, reason)

    def _check_guidance(self, given: Request, checked: CheckedRequest) -> None:
        guidance = checked.guidance
        if guidance is None:
            return
        if self._cfg_parallel and not guidance.has_two_passes:
            condition = "needs a negative prompt" if guidance.is_on else "must be above 1"
            raise OptionError(guidance.option, f"{condition}, since {spell('enable_cfg_parallel')} needs guidance")
        if guidance.is_on:
            return
        advice = f"needs guidance; set {spell(guidance.option)} above 1"
        if given.negative_prompt:
            raise OptionError("negative_prompt", advice)
        if (given.guidance_scale_2 or 0) > 1:  # the first scale turns guidance on or off for both experts
            raise OptionError("guidance_scale_2", advice)
