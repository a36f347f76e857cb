"""The smallest Hydra app, for timing launchers."""

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    print(config.n)


if __name__ == "__main__":
    main()
