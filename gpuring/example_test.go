package gpuring_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

// A writer and a reader share two slots. With a device's memory, each would name its stream in place of nil.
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
