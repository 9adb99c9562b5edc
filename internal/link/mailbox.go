package link

// A mailbox is a way from the consumer to the producer that needs no system call. It holds one message, which the next
// replaces, so it suits credits. A link has one if its Receiver is a Poster and its Sender is a Mailbox. A message there may
// have waited for any time, so it does not show that the peer is alive.

// A Poster is the consumer's end of a mailbox.
type Poster interface {
	// Post replaces the mailbox's message with one of 1 to flow.MaxMessage bytes. It does not block, allocate or keep the
	// slice. Calls never overlap each other or Close, and none follows Close.
	Post(message []byte)
	// Awaited reports whether the producer has asked to be woken for the next message. It is called as Post is.
	Awaited() bool
	// Gathering reports whether frames come so fast that both ends stay awake: see Gatherer. A post then wakes nobody.
	Gathering() bool
}

// A Mailbox is the producer's end of a mailbox.
type Mailbox interface {
	// OnMail is called once, after Start. The link calls f as it does a method of Events, and f must call Collect.
	OnMail(f func())
	// Collect returns the newest message, or nil if it has returned that before. The bytes are valid until the next call.
	// With wake, the function of OnMail is called for the first newer one that no Collect takes meanwhile. It may also be called
	// when there is none, and each call uses up the request. Calls never overlap each other or Close, and none follows Close.
	Collect(wake bool) ([]byte, error)
}

// A Queuer is a ReceiverEvents that can say whether its frames went on to another goroutine. A link that polls yields to that.
type Queuer interface {
	// Queued reports whether any frame was still in use when Arrived last returned. Only the caller of Arrived calls it.
	Queued() bool
}

// A Gatherer is a Mailbox whose consumer can watch for the end of a run of frames. The producer may then keep frames back for
// a batch, with no timer to send the last ones.
type Gatherer interface {
	// CanGather reports whether the consumer is watching. If so, the function of OnMail is called soon after the writes pause,
	// and Write waits for nothing but its own copies. It is called as Collect is.
	CanGather() bool
}
