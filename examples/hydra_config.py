"""A Hydra config, stored resolved. Try: python examples/hydra_config.py optimizer.lr=0.05"""

import hydra
import torch

import deadreckon as dr


@hydra.main(config_path=".", config_name="hydra_config", version_base=None)
def main(config):
    # Named by the settings: the same command resumes, and other settings get another folder.
    folder = f"{config.root}/{dr.config_hash(config)}"
    with dr.Run(folder, config=config, seed=config.seed) as run:
        model = torch.nn.Linear(3, 1)
        optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
        update = dr.Updater(model, optimizer)
        run.restore(model=model, update=update)
        for _ in run.steps(config.steps, save_every=config.save_every):
            inputs = torch.randn(32, 3)
            loss = (model(inputs)[:, 0] - inputs.sum(1)).square().mean()
            update(loss)
            run.log(loss=loss)
    print(folder, dr.read_metrics(folder)[-1])


if __name__ == "__main__":
    main()
