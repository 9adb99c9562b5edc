package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Child returns an Asker that runs a command for each question, so that a library that crashes or
// hangs takes only that process with it. The command calls [AnswerParent]. patience is for each answer.
func Child(patience time.Duration, program string, args ...string) Asker {
	return func(ctx context.Context, q Question, answer func(Answer)) error {
		question, err := json.Marshal(q)
		if err != nil {
			return err
		}
		// Libraries print, so the answers have a pipe of their own.
		answers, theirs, err := os.Pipe()
		if err != nil {
			return err
		}
		defer answers.Close()
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		cmd := exec.CommandContext(ctx, program, args...)
		var log head
		cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = strings.NewReader(string(question)), &log, []*os.File{theirs}
		err = cmd.Start()
		if theirs.Close(); err != nil {
			return err
		}
		silence := time.AfterFunc(patience, func() { cancel(fmt.Errorf("it gave no answer within %v", patience)) })
		defer silence.Stop()
		// A process that is stuck in a driver cannot be killed, so nothing here waits for it to end.
		context.AfterFunc(ctx, func() { answers.Close() })
		for in := json.NewDecoder(answers); ; silence.Reset(patience) {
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
			return fmt.Errorf("it crashed (%s)", strings.TrimSuffix(err.Error()+": "+first, ": "))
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
	_ = Ask(ctx, q, func(a Answer) { failed = out.Encode(a) }) // it fails only by crashing
	return failed
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), 200-len(*h))]...)
	return len(p), nil
}
