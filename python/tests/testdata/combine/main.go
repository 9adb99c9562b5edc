// Combine publishes frames that have items: one stream's frames in batches of three, or several streams' aligned.
//
//	combine OUTPUT INPUT...
package main

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

func main() {
	nc, err := stages.Connect("")
	if err != nil {
		log.Fatal(err)
	}
	p := pipeline.New("combine")
	var inputs []*pipeline.Node
	for _, name := range os.Args[2:] {
		inputs = append(inputs, p.From(stages.Subscribe(nc, name)).Named(name))
	}
	if len(inputs) == 1 {
		inputs[0].Then(stages.Batch(3, 0)).To(stages.Publish(nc, os.Args[1]))
	} else {
		p.Join(stages.Align(stages.AlignConfig{Tolerance: time.Second}), inputs...).To(stages.Publish(nc, os.Args[1]))
	}
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	nc.Close()
}
