_target_: iarap.training.wandb_logger.WandbRun
group: ${name}
