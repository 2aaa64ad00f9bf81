"""What recompiling costs, from iterations of known length."""

import pytest
from campaign import report
from synthetic import write_ddp


@pytest.mark.parametrize("period", [3, 5])
def test_the_cost_includes_the_slower_iteration_that_follows(period):
    def more_ms(number):
        return {0: 200, 1: 30}.get(number % period, 0)

    def extra(_, number):
        return {"forward": more_ms(number)}

    folder = write_ddp("runs", 2, 32, extra, compiling_ms=lambda number: 200 * (number % period == 0))
    (finding,) = report(folder)["findings"]
    assert (finding["kind"], finding["slowdown"]) == ("recompilation", pytest.approx(1 + 2.3 / period, rel=0.01))
