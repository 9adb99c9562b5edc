package cuda

// LegacyStream is CU_STREAM_LEGACY, and PerThreadStream is CU_STREAM_PER_THREAD.
const (
	LegacyStream    Stream = 1
	PerThreadStream Stream = 2
)

// AllStreams is what a Context can do for the work of all its streams, other libraries' included.
type AllStreams interface {
	// RecordAll makes the event stand for all the work so far. Before CUDA 12.5 it fails with NotSupported.
	RecordAll(Event) error
	// SyncAll blocks its thread until all the work so far has finished.
	SyncAll() error
}
