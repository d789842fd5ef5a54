"""What trainers need, on GPUs. The tests themselves are in inside/trainers.py."""


def test_replicas_losses_checkpoints_and_accelerates_state(run_inside, up_to):
    run_inside("trainers", ranks=up_to(2))
