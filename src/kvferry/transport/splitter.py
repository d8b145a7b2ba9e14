"""Keeps each piece of a transfer inside one physical chunk on both sides."""

from kvferry.transport.cutting import cut_pairs
from kvferry.transport.descs import MemoryDescs, check_pairs
from kvferry.transport.regions import VramRegionMap


class VmmDescSplitter:
    """Cuts the descriptors of a transfer so that each lies in one physical chunk on both sides.

    Libraries such as NIXL register CUDA virtual memory one chunk at a time, and a descriptor that
    crosses a chunk edge belongs to no registration. kvferry's agents cut their own requests, so you
    need this only for a backend of your own.

    `local_regions` describes this process's GPU memory, and `remote_regions` describes the peer's.
    """

    def __init__(self, local_regions: VramRegionMap, remote_regions: VramRegionMap) -> None:
        if not all(isinstance(each, VramRegionMap) for each in (local_regions, remote_regions)):
            raise TypeError("a splitter takes two VramRegionMaps")
        self._local_regions = local_regions
        self._remote_regions = remote_regions

    def split(
        self, local: MemoryDescs, remote: MemoryDescs, coalesce: bool = False
    ) -> tuple[MemoryDescs, MemoryDescs]:
        """Cut each pair at every chunk and region edge of each side that is VRAM.

        Returns the new local and remote lists, which still pair up. Empty pairs are dropped. With
        `coalesce`, pairs are sorted by local device and address, and merged where they are adjacent
        on both sides and no edge lies between them.

        Raises `ValueError` unless the lists have the same number of descriptors, of the same
        lengths.
        """
        check_pairs(local, remote)
        cut_local, cut_remote = cut_pairs(
            local.array,
            remote.array,
            self._local_regions.edges_for(local),
            self._remote_regions.edges_for(remote),
            coalesce,
        )
        return MemoryDescs(local.type, cut_local), MemoryDescs(remote.type, cut_remote)
