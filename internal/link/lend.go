package link

// A link may lend: the consumer maps the producer's ring with Kind.Map, and dials with that ring. A transfer then moves only
// its record, whose descriptor names the producer's slot, and the consumer's slots are tokens. Package flow keeps each frame
// until its token is granted again.

// A Lender is a Sender whose consumer has mapped the producer's ring. That mapping can outlast the connection.
type Lender interface {
	// Mapped reports whether the consumer may still have the ring mapped. It is false once the consumer has freed that
	// buffer or has died, and does not block. Call it after Close.
	Mapped() bool
	// Forget frees what Mapped needs. Call it last.
	Forget()
}

// Borrowed reports whether the ring is from Kind.Map.
func (r Ring) Borrowed() bool { return r.SourceSlots > 0 }
