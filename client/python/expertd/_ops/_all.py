"""Every op under expertd's own name, which is all that the engines' ops need of a client."""

from expertd._ops._experts import ExpertOps
from expertd._ops._indexer import IndexerOps
from expertd._ops._route import RouteOps
from expertd._ops._sort import SortOps


class Ops(RouteOps, SortOps, ExpertOps, IndexerOps):
    pass
