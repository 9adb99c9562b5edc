package gpuring_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

// A writer and a reader share two slots. If they used GPU streams, each would pass its stream instead of nil.
func Example() {
	ctx := context.Background()
	ring, err := gpuring.New(gpu.Host, 2, 16)
	if err != nil {
		log.Panic(err)
	}
	go func() {
		defer ring.Close()
		for _, word := range []string{"one", "two", "three"} {
			claim, err := ring.Claim(ctx) // waits for the reader
			if err == nil {
				err = claim.Commit(copy(claim.Data().Bytes(), word), nil)
			}
			if err != nil {
				log.Panic(err)
			}
		}
	}()
	for {
		lease, err := ring.Lease(ctx)
		if err != nil {
			break // io.EOF
		}
		fmt.Printf("%s\n", lease.Data().Bytes())
		lease.Release(nil)
	}
	// Output:
	// one
	// two
	// three
}

// A ring never overwrites a slot that is in use. When all are in use, Claim waits and TryClaim returns false.
func ExampleRing_TryClaim() {
	ring, err := gpuring.New(gpu.Host, 2, 16)
	if err != nil {
		log.Panic(err)
	}
	defer ring.Close()
	for frame := range 3 {
		claim, ok := ring.TryClaim()
		if !ok {
			fmt.Println("frame", frame, "is dropped")
			continue
		}
		fmt.Println("frame", frame, "gets slot", claim.Slot())
		defer claim.Discard(nil)
	}
	// Output:
	// frame 0 gets slot 0
	// frame 1 gets slot 1
	// frame 2 is dropped
}

// Two readers share a slot. It is free again only after both have released it.
func ExampleLease_Retain() {
	ring, err := gpuring.New(gpu.Host, 1, 16)
	if err != nil {
		log.Panic(err)
	}
	defer ring.Close()
	claim, _ := ring.TryClaim()
	first := claim.Lease(copy(claim.Data().Bytes(), "frame"), nil)
	second := first.Retain()

	first.Release(nil)
	_, free := ring.TryClaim()
	fmt.Printf("free: %v, and the second reader sees %q\n", free, second.Data().Bytes())

	second.Release(nil)
	claim, free = ring.TryClaim()
	fmt.Println("free:", free)
	claim.Discard(nil)
	// Output:
	// free: false, and the second reader sees "frame"
	// free: true
}

// Wrap builds a ring in memory that the caller owns, and says when the ring has finished with it.
func ExampleWrap() {
	layout, err := gpuring.NewLayout(4, 1000)
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%+v needs %d bytes\n", layout, layout.Bytes())
	ring, err := gpuring.Wrap(gpu.WrapBytes(make([]byte, layout.Bytes())), layout, func() { fmt.Println("the buffer can be freed") })
	if err != nil {
		log.Panic(err)
	}
	claim, _ := ring.TryClaim()
	ring.Close()
	fmt.Println("closed, with one slot in use")
	claim.Discard(nil)
	// Output:
	// {Slots:4 SlotSize:1000 Stride:1024} needs 4072 bytes
	// closed, with one slot in use
	// the buffer can be freed
}
