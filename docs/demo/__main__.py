"""`python -m docs.demo`, from the root of the checkout."""

import torch

from docs.demo.measuring import examine, seconds_per_step
from docs.demo.showing import draw, print_tables
from docs.demo.training import BATCH_SIZE, ResidualNet, digits, train


def main(width=32, epochs=8, rounds=7, picture="demo.png"):
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = digits()
    model = ResidualNet(width)
    before = examine(model, x, y)
    train(model, x, y, epochs)
    after = examine(model, x, y)
    seconds = seconds_per_step(model, x[:BATCH_SIZE], y[:BATCH_SIZE], rounds)

    accuracy = (model(x_test).argmax(1) == y_test).float().mean()
    print(f"\nTrained on {len(x):,} handwritten digits. Accuracy on {len(x_test)} others: {accuracy:.1%}")
    print_tables(y, before, after, seconds)
    draw(x, y, before, after, seconds).savefig(picture, dpi=120)
    print(f"\nSaved {picture}")


if __name__ == "__main__":
    main()
