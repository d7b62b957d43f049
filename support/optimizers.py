"""What an optimizer does, apart from the numbers that may change from step to step."""

from dataclasses import dataclass

SETTINGS = ("lr", "weight_decay", "beta1", "beta2", "eps")
"""Those numbers, for one group of parameters. SGD's momentum and dampening are its betas."""

FLAGS = ("momentum", "nesterov", "amsgrad", "decoupled", "maximize")


@dataclass(frozen=True)
class Rule:
    """How one variable is updated."""

    is_adam: bool
    group: int
    """The row of the table of settings that it reads."""
    flags: frozenset[str] = frozenset()

    @property
    def moments(self) -> tuple[str, ...]:
        """PyTorch's names for the state that has the shape of the parameter."""
        if self.is_adam:
            moments = "exp_avg", "exp_avg_sq"
            return (*moments, "max_exp_avg_sq") if "amsgrad" in self.flags else moments
        return ("momentum_buffer",) if "momentum" in self.flags else ()

    @property
    def counter(self) -> str:
        """The state that counts updates. PyTorch's SGD has none, but its first update differs."""
        return "step" if self.is_adam else "momentum_steps"


def state_name(parameter: str, key: str) -> str:
    return f"optimizer.{parameter}.{key}"
