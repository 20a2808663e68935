//! Paths that are not a plain file.

use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::Command;

use super::*;

#[tokio::test]
async fn a_chain_of_links_is_written_through() {
    for exists in [true, false] {
        let (links, target) = (tempfile::tempdir().unwrap(), Target::new());
        let at = |name| links.path().join(name);
        fs::create_dir(at("inner")).unwrap();
        symlink("inner/second", at("first")).unwrap();
        symlink("../third", at("inner/second")).unwrap();
        symlink(&target, at("third")).unwrap();
        if exists {
            fs::write(&target, "stale").unwrap();
        }
        download(&Api::script([whole()])).to_file(at("first")).await.unwrap();
        target.assert_holds_only(&pattern(LENGTH));
        assert_eq!(["first", "inner/second", "third"].map(|name| at(name).is_symlink()), [true; 3]);
        assert_eq!(fs::read_dir(&links).unwrap().count(), 3);
    }
}

#[tokio::test]
async fn what_is_not_a_regular_file_is_refused_before_any_request() {
    let (api, target) = (Api::script([whole()]), Target::new());
    let at = |name| target.directory.path().join(name);
    fs::create_dir(at("directory")).unwrap();
    assert!(Command::new("mkfifo").arg(at("fifo")).status().unwrap().success());
    let _socket = UnixListener::bind(at("socket")).unwrap();
    symlink("fifo", at("link")).unwrap();

    for name in ["directory", "fifo", "socket", "link", "missing/", "missing/."] {
        let error = download(&api).to_file(at(name)).await.unwrap_err();
        let path = at(name).display().to_string();
        let expected = format!("cannot write the download to {path}: it is not a regular file");
        assert_eq!(error.to_string(), expected);
    }
    assert_eq!(api.count(), 0);
    assert_eq!(target.files().len(), 4);
    assert!(fs::metadata(at("link")).unwrap().file_type().is_fifo());
}

#[tokio::test]
async fn a_loop_of_links_is_refused() {
    let (api, target) = (Api::script([whole()]), Target::new());
    symlink(&target, &target).unwrap();
    download(&api).to_file(&target).await.unwrap_err();
    assert_eq!(api.count(), 0);
    assert!(target.path.is_symlink());
}

#[tokio::test]
async fn a_socket_that_appears_meanwhile_is_not_replaced() {
    let target = Target::new();
    let path = target.path.clone();
    let download = download(&Api::script([whole()]));
    let download = download.on_progress(move |_| drop(UnixListener::bind(&path)));
    download.to_file(&target).await.unwrap_err();
    assert!(fs::metadata(&target).unwrap().file_type().is_socket());
    assert_eq!(target.files().len(), 1);
}

#[tokio::test]
async fn a_part_that_is_replaced_meanwhile_does_not_become_the_file() {
    let (target, victim) = (Arc::new(Target::new()), Target::new());
    fs::write(&victim, "untouched").unwrap();
    let (seen, to) = (Arc::clone(&target), victim.path.clone());
    let download = download(&Api::script([whole()])).on_progress(move |_| {
        let part = seen.files_ending_in("part").remove(0);
        fs::remove_file(&part).unwrap();
        symlink(&to, part).unwrap();
    });
    download.to_file(&*target).await.unwrap_err();
    assert_eq!(target.files().len(), 0);
    victim.assert_holds_only(b"untouched");
}

#[tokio::test]
async fn the_part_of_a_private_read_only_file_is_private_and_writable() {
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let target = Arc::new(Target::new());
    fs::write(&*target, "old").unwrap();
    fs::set_permissions(&*target, PermissionsExt::from_mode(0o400)).unwrap();
    let (seen, (sender, modes)) = (Arc::clone(&target), std::sync::mpsc::channel());
    let download = download(&Api::script([whole()])).on_progress(move |_| {
        sender.send(["part", "resume"].map(|end| mode(&seen.files_ending_in(end)[0]))).unwrap();
    });
    download.to_file(&*target).await.unwrap();
    assert_eq!(modes.try_recv().unwrap(), [0o600; 2]);
    assert_eq!(mode(&target.path), 0o400);
}
