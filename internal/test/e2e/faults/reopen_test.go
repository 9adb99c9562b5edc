//go:build linux

package faults

import (
	"context"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// The second format needs a new ring, which a consumer opens only once it has handled the first one's frames.
func TestANewFormatWaitsForASlowLosslessConsumer(t *testing.T) {
	onEachLink(t, func(r *rig) {
		producer := pipeline.New("producer")
		producer.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
			for _, size := range []int{100, 200} {
				out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Slots: 4})
				for i := 0; i < 3 && err == nil; i++ {
					var d pipeline.Draft
					if d, err = out.Claim(ctx); err == nil {
						err = d.Send(size)
					}
				}
				if err != nil {
					return err
				}
			}
			return nil
		})).To(proctest.Publish(r, r.nc, stream, stages.WaitFor(2), stages.Grace(grace)))

		all, ctx := errgroup.WithContext(r.Context())
		all.Go(func() error { return producer.Run(ctx) })
		for _, delay := range []time.Duration{0, grace * 3 / 2} {
			var sizes []int
			consumer := pipeline.New("consumer")
			consumer.From(proctest.Subscribe(r, r.nc, stream, stages.OverLink(r.link), stages.Slots(4))).
				To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
					if sizes = append(sizes, f.Data().Len()); len(sizes) == 1 {
						time.Sleep(delay)
					}
					return nil
				}))
			all.Go(func() error {
				err := consumer.Run(ctx)
				if !slices.Equal(sizes, []int{100, 100, 100, 200, 200, 200}) {
					r.Errorf("the consumer that is slow by %v got frames of %v bytes", delay, sizes)
				}
				return err
			})
		}
		testenv.NoError(r, all.Wait())
	})
}
