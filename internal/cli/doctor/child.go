package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// Child returns an Asker that runs a command for each question, so that a library that crashes or hangs takes down only that
// process. The command must call [AnswerParent]. The timeout applies to each answer.
func Child(timeout time.Duration, program string, args ...string) Asker {
	return func(ctx context.Context, q Question, answer func(Answer)) error {
		question, err := json.Marshal(q)
		if err != nil {
			return err
		}
		// Libraries may print to standard output, so the answers have their own pipe.
		answers, childEnd, err := os.Pipe()
		if err != nil {
			return err
		}
		defer answers.Close()
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		cmd := exec.CommandContext(ctx, program, args...)
		// What a library prints before it crashes goes into the facts, so it is given no credential to print.
		cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "NATS_") || strings.HasPrefix(v, "OTEL_") })
		var log prefixBuffer
		cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = strings.NewReader(string(question)), &log, []*os.File{childEnd}
		err = cmd.Start()
		childEnd.Close()
		if err != nil {
			return err
		}
		watchdog := time.AfterFunc(timeout, func() { cancel(fmt.Errorf("the child process gave no answer within %v", timeout)) })
		defer watchdog.Stop()
		// A process that is stuck in a driver cannot be killed, so after a timeout nothing waits for it to exit.
		context.AfterFunc(ctx, func() { answers.Close() })
		for in := json.NewDecoder(answers); ; watchdog.Reset(timeout) {
			var a Answer
			if in.Decode(&a) != nil {
				break
			}
			answer(a)
		}
		ended := make(chan error, 1)
		go func() { ended <- cmd.Wait() }()
		select {
		case err = <-ended:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			first, _, _ := strings.Cut(strings.TrimSpace(string(log)), "\n")
			return fmt.Errorf("the child process crashed (%s)", strings.TrimSuffix(err.Error()+": "+first, ": "))
		}
		return nil
	}
}

// AnswerParent is the body of the command that [Child] runs.
func AnswerParent(ctx context.Context, question io.Reader) error {
	var q Question
	if err := json.NewDecoder(question).Decode(&q); err != nil {
		return err
	}
	var failed error
	out := json.NewEncoder(os.NewFile(3, "answers"))
	_ = Ask(ctx, q, func(a Answer) { failed = out.Encode(a) }) // Ask never returns an error
	return failed
}

// A prefixBuffer keeps the first 200 bytes that are written to it.
type prefixBuffer []byte

func (h *prefixBuffer) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), 200-len(*h))]...)
	return len(p), nil
}
