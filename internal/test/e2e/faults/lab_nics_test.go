//go:build linux

package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

// NATS and tcp have the first cable, and RDMA has the other two. A port goes down at the producer, and later both of the
// consumer's do.
func TestLabStreamsChangeNICsFallBackAndReturn(t *testing.T) {
	const frames, size = 20, 16 * width
	clip := []byte(y4mHeader(size))
	for n := range uint64(frames) {
		clip = appendFrame(append(clip, frameLine...), n, size)
	}
	input := filepath.Join(t.TempDir(), "in.y4m")
	testenv.NoError(t, os.WriteFile(input, clip, 0o666))
	t.Setenv("CABLES", "3")
	share := proctest.Lab(t, fmt.Sprintf("input=%q", input)+ends+`
rdma link delete rxe0
printf 's.%s %q --loop --fps 10\n' a "$input" b "$input" >/tmp/streams
run producer producer --streams /tmp/streams --grace 1m
meet spread
ip link set eth2 down
meet moved
ip link set eth2 up
meet returned
kill -INT "${pids[@]}"
wait "${pids[@]}"`, ends+`
rdma link delete rxe0
run consumer consumer 's.*' '/tmp/*.y4m'
# on 'PORT PORT' waits until the newest paths in the log end in those ports, and both outputs have grown since.
path() { grep "feed=s.$1 .*path=" consumer.log | tail -n 1 | grep -Eo 'tcp,|rxe[0-9]' | tail -n 1 | tr -d , || true; }
on() {
  until [[ $({ path a; path b; } | sort | xargs) == "$1" ]]; do kill -0 "${pids[@]}"; sleep 0.3; done
  echo "$SECONDS s: $1"; grows a 1; grows b 1
}
on 'rxe1 rxe2'
meet spread
on 'rxe1 rxe1'
penstock ls s.a >ls.txt || true
meet moved
on 'rxe1 rxe2'
cp consumer.log one-cut.txt
ip link set eth1 down; ip link set eth2 down
on 'tcp tcp'
ip link set eth1 up; ip link set eth2 up
on 'rxe1 rxe2'
meet returned
finish`)

	read := func(name string) string { return string(testenv.Must(os.ReadFile(filepath.Join(share, name)))) }
	t.Log(read("consumer.log"), read("ls.txt"))
	if strings.Contains(read("one-cut.txt"), `path="tcp`) {
		t.Error("a stream left RDMA while one link was cut")
	}
	report := proctest.ReadJSON[stages.SetReport](t, filepath.Join(share, "consumer.json"))
	if len(report.Streams) != 2 || report.Path == nil || report.Path.Link != "rdma" {
		t.Fatalf("the report is %s", read("consumer.json"))
	}
	for _, s := range report.Streams {
		written := uint64(0)
		err := readFrames(strings.NewReader(read(strings.TrimPrefix(s.Stream, "s.")+".y4m")), func(n uint64) error {
			if written++; n != (written-1)%frames {
				return fmt.Errorf("frame %d of the output is frame %d of the clip", written-1, n)
			}
			return nil
		})
		if err != nil || written != s.Offered || s.Path.ConsumerNIC == "" {
			t.Errorf("%s wrote %d frames of %d, by %+v: %v", s.Stream, written, s.Offered, s.Path, err)
		}
	}
}
