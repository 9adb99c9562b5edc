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
// consumer's do. Each step waits for the paths that it expects, however long that takes.
//
// A guest that gets no CPU for two seconds looks like a dead route, and its streams then rightly go to tcp. So the first cut
// is made again if that happens, whereas a stream that cannot change NICs leaves RDMA every time.
func TestLabStreamsChangeNICsFallBackAndReturn(t *testing.T) {
	const frames, size = 20, 16 * width
	clip := []byte(y4mHeader(size))
	for n := range uint64(frames) {
		clip = appendFrame(append(clip, frameLine...), n, size)
	}
	input := filepath.Join(t.TempDir(), "in.y4m")
	testenv.NoError(t, os.WriteFile(input, clip, 0o666))
	t.Setenv("CABLES", "3")
	t.Setenv("LIMIT", "500")
	share := proctest.Lab(t, fmt.Sprintf("input=%q", input)+ends+`
rdma link delete rxe0
printf 's.%s %q --loop --fps 5\n' a "$input" b "$input" >/tmp/streams
run producer producer --streams /tmp/streams --grace 3m
state=up
until [[ -e returned ]]; do
  [[ ! -e .failed ]]
  if [[ -e $state.done ]]; then
    rm $state.done
    [[ $state == up ]] && state=down || state=up
    ip link set eth2 $state
  fi
  sleep 0.3
done
kill -INT "${pids[@]}"
wait "${pids[@]}"`, ends+`
rdma link delete rxe0
touch consumer.log
run consumer consumer 's.*' '/tmp/*.y4m'
# on 'PORT PORT' waits until the newest paths in the log end in those ports, and both outputs have grown since.
paths() {
  local line a='' b='' pattern='feed=s\.(.) .* path="(tcp|rdma.* to (rxe.):1")'
  while read -r line; do
    [[ ! $line =~ $pattern ]] || printf -v "${BASH_REMATCH[1]}" %s "${BASH_REMATCH[3]:-tcp}"
  done <consumer.log
  [[ "$a $b" == "$1" || "$b $a" == "$1" ]]
}
on() {
  until paths "$1"; do kill -0 "${pids[@]}"; [[ ! -e .failed ]]; sleep 0.3; done
  echo "$SECONDS s: $1"; grows a 0; grows b 0
}
on 'rxe1 rxe2'
for _ in 1 2 3 4; do
  before=$(wc -l <consumer.log)
  touch up.done
  while [[ -e up.done ]]; do sleep 0.1; done
  on 'rxe1 rxe1'
  touch down.done
  while [[ -e down.done ]]; do sleep 0.1; done
  on 'rxe1 rxe2'
  tail -n +$((before + 1)) consumer.log >one-cut.txt
  if ! grep -q 'path="tcp' one-cut.txt && grep -q 'moved to a better path' one-cut.txt; then break; fi
done
ip link set eth1 down; ip link set eth2 down
on 'tcp tcp'
ip link set eth1 up; ip link set eth2 up
on 'rxe1 rxe2'
touch returned
finish`)

	read := func(name string) string { return string(testenv.Must(os.ReadFile(filepath.Join(share, name)))) }
	t.Log(read("consumer.log"))
	if log := read("one-cut.txt"); strings.Contains(log, `path="tcp`) || !strings.Contains(log, "moved to a better path") {
		t.Errorf("with one link cut and restored, a stream left RDMA or none returned:\n%s", log)
	}
	report := proctest.ReadJSON[stages.SetReport](t, filepath.Join(share, "consumer.json"))
	if len(report.Streams) != 2 || report.PathChanges < 6 { // one stream moved twice, and then both did
		t.Fatalf("the report is %s", read("consumer.json"))
	}
	sent := proctest.ReadJSON[struct{ Frames uint64 }](t, filepath.Join(share, "producer.json")).Frames
	total := uint64(0)
	for _, s := range report.Streams {
		written := uint64(0)
		err := readFrames(strings.NewReader(read(strings.TrimPrefix(s.Stream, "s.")+".y4m")), func(n uint64) error {
			if written++; n != (written-1)%frames {
				return fmt.Errorf("frame %d of the output is frame %d of the clip", written-1, n)
			}
			return nil
		})
		if total += written; err != nil || written != s.Offered {
			t.Errorf("%s wrote %d frames of %d: %v", s.Stream, written, s.Offered, err)
		}
	}
	if total != sent {
		t.Errorf("the outputs have %d frames, and the producer sent %d", total, sent)
	}
}
