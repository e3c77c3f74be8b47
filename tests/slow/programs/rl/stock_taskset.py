"""The task as a verifiers taskset. Run as a module, it is the MCP tool server."""

import stock
import verifiers.v1 as vf

__all__ = ["StockTasks"]


class Warehouse(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "warehouse"

    @vf.tool
    def count(self, item: str) -> str:
        """Count an item."""
        return f"{stock.STOCK[item]} left"


class Item(vf.TaskData):
    item: str


class StockTask(vf.Task[Item]):
    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        return max(stock.score(self.data.item, trace.last_reply), 0.0)

    @vf.reward(weight=0.25)
    async def lost(self, trace: vf.Trace) -> float:
        return 4 * min(stock.score(self.data.item, trace.last_reply), 0.0)


class StockTasks(vf.Taskset[StockTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Warehouse(vf.SharedToolsetConfig())]

    def load(self):
        rows = (Item(prompt=stock.question(item), item=item) for item in stock.TRAIN + stock.EVALUATION)
        return [StockTask(row, self.config.task) for row in rows]


if __name__ == "__main__":
    Warehouse.run()
