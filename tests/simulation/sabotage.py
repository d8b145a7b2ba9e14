"""Faults to plant in the real code. The simulation must find each of them."""

from copy import copy
from types import SimpleNamespace

from kvferry.cache import KVCacheManager
from kvferry.cache.sealed import SealedPages
from kvferry.cache.snapshots import Snapshots
from kvferry.handoff import Cause, source, source_links
from kvferry.handoff.messages import Commit, Done
from kvferry.handoff.offer import Offer
from kvferry.handoff.receiver import Receiver
from kvferry.handoff.source import Source
from kvferry.memory.grid import Grid
from kvferry.memory.page_sums import PageSums
from kvferry.store import Job, loading


def break_lease_checking(patch):
    """A source takes back granted pages in silence, and confirms whoever says that it is done."""
    end, heard = Source._end, Source.heard

    def end_in_silence(self, offer, failure):
        is_expired = failure and failure.cause is Cause.LEASE_EXPIRED
        if is_expired and offer.published == offer.num_tokens:
            for claim in [
                each for each in offer.claims if each.num_granted == len(offer.prefill_chunks)
            ]:
                self._fabric.leases.discard(claim.lease)
                offer.claims.remove(claim)
                del claim.receiver.claims[claim.id]
        end(self, offer, failure)

    def confirm_anyone(self, connection, message):
        heard(self, connection, message)
        if isinstance(message, Done):
            connection.send(Commit(message.claim, None))

    patch.setattr(Source, "_end", end_in_silence)
    patch.setattr(Source, "heard", confirm_anyone)


def trust_the_lease_word(patch):
    """A receiver that was granted a lease word does not read it again after its copy."""
    finish = Receiver._finish

    def finish_and_trust(self, intake):
        finish(self, intake)
        for leg in intake.legs:
            leg.is_committed = bool(leg.lease) and leg.source.connection.is_local

    patch.setattr(Receiver, "_finish", finish_and_trust)


def break_quarantine(patch):
    """A receiver releases a failed hand-off's pages while a copy may still write to them."""

    def release_at_once(self, intake):
        if not vars(intake).get("is_released"):
            intake.is_released = True
            self._tracker.release(intake.handoff)

    patch.setattr(Receiver, "_release", release_at_once)


def break_slot_detachment(patch):
    """A sequence goes on naming the index slot that it has released."""
    release = KVCacheManager.release_index_slot

    def release_and_remember(self, sequence):
        slot = sequence.index_slot
        release(self, sequence)
        sequence.index_slot = slot

    patch.setattr(KVCacheManager, "release_index_slot", release_and_remember)


def keep_stale_sums(patch):
    """Kept sums stay with a page's number, and so outlive its bytes."""

    def find_by_number(self, group, first_index, numbers):
        records = vars(self).setdefault("records", {})
        return [records.setdefault((group, n), SimpleNamespace(sums=None)) for n in numbers]

    patch.setattr(SealedPages, "find", find_by_number)


def trust_stored_rows(patch):
    """An object's checksum is not compared."""
    patch.setattr(loading, "check_end", lambda reader, header, total: None)


def let_ended_jobs_copy(patch):
    """A load or a save that has been given up goes on, in pages that are another's by then."""
    patch.setattr(Job, "check", lambda self: None)


def ignore_other_receivers(patch):
    """A source rank takes the ranks that read from it for all the receiving ranks there are."""
    is_complete = Offer.is_complete.fget

    def is_complete_here(self):
        local = copy(self)
        if self.claims:
            local.done = set(range(self.num_receivers))
        return is_complete(local)

    patch.setattr(Offer, "is_complete", property(is_complete_here))


def ignore_other_sources(patch):
    """A source rank commits as soon as it is prepared, without waiting for the other ranks."""
    advance = Source._advance

    def advance_alone(self, offer, has_news=False):
        if offer.is_complete:
            offer.prepared.update(offer.siblings)
        advance(self, offer, has_news)

    patch.setattr(Source, "_advance", advance_alone)


def fail_when_prepared(patch):
    """A source rank still fails a hand-off after it has told the others that it will not."""

    def fail(self, offer, failure):
        if not offer.has_ended:
            self._end(offer, failure)

    patch.setattr(Source, "_fail", fail)


def keep_failures_from_siblings(patch):
    """A source rank tells the others of a failure only when they ask."""
    tell = Source._send_to_siblings

    def tell_good_news(self, offer, standing):
        if standing.failure is None:
            tell(self, offer, standing)

    patch.setattr(Source, "_send_to_siblings", tell_good_news)


def keep_every_link(patch):
    """A receiver keeps the links that it dialled only to learn a layout."""
    get = source_links.SourceLinks.get

    def get_and_keep(self, endpoint):
        found = get(self, endpoint)
        found.is_kept = True
        return found

    patch.setattr(source_links.SourceLinks, "get", get_and_keep)


def keep_state_of_failed_steps(patch):
    """A sequence leaves its state as a snapshot, though a step may have run past its commit."""
    cache = Snapshots.cache_live_state

    def cache_anyway(self):
        self._sequence.capacity = self._sequence.num_committed
        cache(self)

    patch.setattr(Snapshots, "cache_live_state", cache_anyway)


def send_state_early(patch):
    """State travels with the first chunk of a prompt, and not with the last."""
    needed = Grid.needed

    def needed_at_first(self, total, start, end, num_cached=0):
        if self.is_state:
            return [range(self.rows_per_page)] if start == 0 < end else []
        return needed(self, total, start, end, num_cached)

    patch.setattr(Grid, "needed", needed_at_first)


def skip_state_of_held_prompts(patch):
    """A receiver that holds every token of a prompt is taken to hold its state too."""
    needed = Grid.needed

    def needed_unless_held(self, total, start, end, num_cached=0):
        return [] if num_cached == total else needed(self, total, start, end, num_cached)

    patch.setattr(Grid, "needed", needed_unless_held)


def keep_sums_of_state(patch):
    """A page of state keeps its sums, as a full page of tokens does."""

    def sum_as_tokens(memory, grid, pages, parts):
        grid = copy(grid)
        grid.is_state = False
        return PageSums(memory, grid, pages, parts)

    patch.setattr(source, "PageSums", sum_as_tokens)


def swap_source_ranks(patch):
    """A receiver takes each of two tensor-parallel ranks to hold the other's heads."""
    find_routes = source_links.find_routes

    def find_swapped(ours, theirs, rank):
        swapped = [[copy(grid) for grid in grids] for grids in theirs]
        for grids, others in zip(swapped, reversed(theirs), strict=True):
            for grid, other in zip(grids, others, strict=True):
                grid.keys, grid.ids = other.keys, other.ids
        return find_routes(ours, swapped, rank)

    patch.setattr(source_links, "find_routes", find_swapped)
